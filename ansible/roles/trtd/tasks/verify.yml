---
- name: Ask one host of each deployment that needed no change
  ansible.builtin.import_tasks: wait.yml
  vars:
    _trtd_awaited: "{{ _trtd_steps.verify }}"
    _trtd_goal: serving
    _trtd_seconds: "{{ trtd_wait_timeout }}"

- name: Say which does not serve # noqa: run-once[task]
  ansible.builtin.fail:
    msg: "A deployment needs no change, but does not serve as described.\n{{ _trtd_failures | trtd_failure_lines | join('\n') }}"
  when: _trtd_failures | length > 0
  run_once: true
