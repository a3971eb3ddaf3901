---
# A unit is ready only when its peers are there too, so a start that blocks would never end.
- name: Start the members, without blocking
  ansible.builtin.systemd_service:
    name: trtd@{{ item }}.service
    state: started
    no_block: true
  loop: "{{ _trtd_steps.start }}"

- name: Wait until the started daemons answer, so that the reload includes them
  ansible.builtin.import_tasks: wait.yml
  vars:
    _trtd_awaited: "{{ _trtd_steps.wait_daemon }}"
    _trtd_goal: answering
    _trtd_seconds: 60

- name: Reload, on one host of each deployment
  ansible.builtin.command:
    argv: [/usr/local/bin/trtctl, reload, "{{ item }}", --json, "--timeout={{ _trtd_seconds }}"]
  vars:
    _trtd_seconds: "{{ _trtd_plan.loads[item] * (trtd_wait_timeout | int) }}"
  loop: "{{ _trtd_steps.reload | trtd_not_failed(_trtd_failures) }}"
  register: _trtd_step
  changed_when: _trtd_step.rc == 0
  failed_when: false

- name: Share the reloads that failed
  ansible.builtin.import_tasks: share_failures.yml
  vars:
    _trtd_stage: reload

- name: Wait until each deployment serves
  ansible.builtin.import_tasks: wait.yml
  vars:
    _trtd_awaited: "{{ _trtd_steps.wait_serving }}"
    _trtd_goal: serving
    _trtd_seconds: "{{ trtd_wait_timeout }}"

- name: Wait until each started member has joined
  ansible.builtin.import_tasks: wait.yml
  vars:
    _trtd_awaited: "{{ _trtd_steps.wait_joined }}"
    _trtd_goal: serving
    _trtd_seconds: 60
