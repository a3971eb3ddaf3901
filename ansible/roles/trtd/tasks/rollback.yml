---
- name: Survey the hosts again
  ansible.builtin.import_tasks: survey.yml

- name: Plan the rollback # noqa: run-once[task]
  ansible.builtin.set_fact:
    _trtd_rollback: "{{ _trtd_hosts | trtd_rollback(_trtd_plan.changes, _trtd_failures, _trtd_plan.release) }}"
    _trtd_failures: []
  run_once: true

- name: Go back
  vars:
    _trtd_steps: "{{ _trtd_rollback.changes | trtd_steps(inventory_hostname) }}"
  block:
    - name: Stop what was started
      ansible.builtin.import_tasks: stop.yml

    - name: Put back the files
      ansible.builtin.import_tasks: undo.yml
      vars:
        _trtd_verb: restore
        _trtd_subjects: "{{ (_trtd_version_record if _trtd_rollback.restores_version else []) + _trtd_steps.record }}"

    - name: Restart the daemons from the version before
      ansible.builtin.include_tasks: restart_daemons.yml
      when: _trtd_rollback.changes.values() | selectattr('restart_daemon') | length > 0

    - name: Configure HAProxy for the specs before
      ansible.builtin.include_tasks: proxy.yml
      vars:
        _trtd_proxies: "{{ _trtd_plan.proxies | dict2items | selectattr('value.can_go_back') | items2dict }}"
      when: _trtd_proxies | length > 0

    - name: Bring back what ran before
      ansible.builtin.import_tasks: serve.yml
