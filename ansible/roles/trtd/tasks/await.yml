---
- name: Wait until trtd {{ _trtd_goal }}
  ansible.builtin.command:
    argv: ["{{ trtd_python }}", -I, "-", "{{ item }}", "{{ _trtd_goal }}", "{{ _trtd_seconds | string }}"]
    stdin: "{{ lookup('ansible.builtin.file', 'await_member.py') }}"
  loop: "{{ _trtd_awaited | trtd_without(_trtd_failures) }}"
  register: _trtd_step
  changed_when: false
  failed_when: false

- name: Gather the waits that were in vain
  ansible.builtin.import_tasks: gather.yml
  vars:
    _trtd_stage: "{{ _trtd_goal }}"
