---
# The version's number does not tell, since a build from git has that of the release before it.
- name: Look for the version's supervisor # noqa: run-once[task]
  ansible.builtin.shell:
    cmd: ls -d {{ _trtd_env | quote }}/lib/python*/site-packages/trtd/_supervisor
  register: _trtd_step
  changed_when: false
  failed_when: false
  run_once: true

- name: Plan again, for a version that has none
  when: _trtd_step.rc != 0
  block:
    - name: Plan the restarts # noqa: run-once[task]
      ansible.builtin.set_fact:
        _trtd_plan: "{{ _trtd_hosts | trtd_plan(_trtd_desired, _trtd_plan.release | combine(_trtd_lack)) }}"
      vars:
        _trtd_lack: { lacks_supervisor: true }
      run_once: true

    - name: Say what is to be done instead # noqa: run-once[task]
      ansible.builtin.debug:
        msg: "{{ ['This version cannot take over the ranks that run.'] + _trtd_plan.summary }}"
      run_once: true
