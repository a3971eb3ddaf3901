---
# Where a daemon runs, it holds the ports and GPUs, so only the spec and the model are read.
- name: Check each deployment that is to start here, as the user who will run it
  ansible.builtin.command:
    argv: "{{ _trtd_as_service + [_trtd_trtctl, 'check', item.name, '--json'] + item.flags }}"
    chdir: /
  vars:
    _trtd_as_service: [setpriv, --reuid=trtd, --regid=trtd, --init-groups, --reset-env]
  loop: "{{ _trtd_mine.checks }}"
  loop_control:
    label: "{{ item.name }}"
  register: _trtd_step
  changed_when: false
  failed_when: false

- name: Gather the checks' errors
  ansible.builtin.import_tasks: gather.yml
  vars:
    _trtd_stage: check

- name: Install the version's own unit
  ansible.builtin.command:
    argv: ["{{ _trtd_trtctl }}", install, --json]
  when: _trtd_mine.switch_version and _trtd_failures | length == 0
  register: _trtd_step
  changed_when: _trtd_step.rc == 0
  failed_when: false

- name: Gather the refusals
  ansible.builtin.import_tasks: gather.yml
  vars:
    _trtd_stage: check

- name: Link the commands
  ansible.builtin.file:
    path: /usr/local/bin/{{ item }}
    src: "{{ _trtd_env }}/bin/{{ item }}"
    state: link
    force: true
    follow: false
  loop: [trtd, trtctl]
  when: _trtd_mine.switch_version and _trtd_failures | length == 0
