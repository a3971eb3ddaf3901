---
# It needs no timeout: trtd gives up on a daemon that does not come back.
- name: Restart the daemons under their ranks, from one host of each deployment
  ansible.builtin.command:
    argv: [/usr/local/bin/trtctl, restart-daemon, "{{ item }}", --json]
  loop: "{{ _trtd_steps.restart_daemon }}"
  register: _trtd_step
  changed_when: true
  failed_when: false

- name: Share the restarts that failed
  ansible.builtin.import_tasks: share_failures.yml
  vars:
    _trtd_stage: daemon
