---
- name: Make a key where there is none, or a new one is asked for
  ansible.builtin.command:
    argv: ["{{ _trtd_trtctl }}", keygen, --force, "/etc/trtd/{{ item }}.key"]
  loop: "{{ _trtd_mine.make_keys }}"
  changed_when: true

- name: Read the key on a host that has it
  ansible.builtin.slurp:
    src: /etc/trtd/{{ item }}.key
  loop: "{{ _trtd_mine.give_keys }}"
  register: _trtd_keys
  no_log: true

- name: Write the key on the hosts that lack it
  ansible.builtin.copy:
    content: "{{ (_trtd_given | selectattr('item', '==', item.name) | first).content | b64decode }}"
    dest: /etc/trtd/{{ item.name }}.key
    owner: trtd
    group: trtd
    mode: "0600"
  vars:
    _trtd_given: "{{ hostvars[item.giver]._trtd_keys.results }}"
  loop: "{{ _trtd_mine.take_keys }}"
  diff: false
  no_log: true

# Or a later task that prints all variables would show them.
- name: Forget the keys
  ansible.builtin.set_fact:
    _trtd_keys: {}
