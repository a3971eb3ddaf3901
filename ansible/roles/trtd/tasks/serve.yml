---
# A unit is ready only when its peers are there too, so a start that blocks would never end.
- name: Start the members, without blocking
  ansible.builtin.systemd_service:
    name: trtd@{{ item }}.service
    state: started
    no_block: true
  loop: "{{ _trtd_steps.start }}"

- name: Wait until their daemons answer
  ansible.builtin.import_tasks: await.yml
  vars:
    _trtd_awaited: "{{ _trtd_steps.start }}"
    _trtd_goal: answers
    _trtd_seconds: 60

- name: Reload, on one host of each deployment
  ansible.builtin.command:
    argv: [/usr/local/bin/trtctl, reload, "{{ item }}", --json, "--timeout={{ _trtd_two_loads }}"]
  vars:
    _trtd_two_loads: "{{ 2 * (trtd_wait_timeout | int) }}" # the new revision's, and the old one's again
  loop: "{{ _trtd_steps.reload | trtd_without(_trtd_failures) }}"
  register: _trtd_step
  changed_when: _trtd_step.rc == 0
  failed_when: false

- name: Gather the reloads that failed
  ansible.builtin.import_tasks: gather.yml
  vars:
    _trtd_stage: reload

- name: Wait until each deployment serves
  ansible.builtin.import_tasks: await.yml
  vars:
    _trtd_awaited: "{{ _trtd_steps.watch }}"
    _trtd_goal: serves
    _trtd_seconds: "{{ trtd_wait_timeout }}"

- name: Wait until each started member has joined
  ansible.builtin.import_tasks: await.yml
  vars:
    _trtd_awaited: "{{ _trtd_steps.join }}"
    _trtd_goal: serves
    _trtd_seconds: 60
