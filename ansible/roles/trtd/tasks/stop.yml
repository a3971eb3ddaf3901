---
# All are told before any is waited for, or the last would take over from the first.
- name: Ask the members to stop that leave or must start anew
  ansible.builtin.systemd_service:
    name: trtd@{{ item }}.service
    state: stopped
    no_block: true
  loop: "{{ _trtd_steps.stop }}"

- name: Wait until they have stopped # noqa: command-instead-of-module
  ansible.builtin.command:
    argv: [systemctl, stop, "trtd@{{ item }}.service"]
  loop: "{{ _trtd_steps.stop }}"
  changed_when: false
