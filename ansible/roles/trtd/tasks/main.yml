---
- name: Survey the hosts
  ansible.builtin.import_tasks: survey.yml

# A host that cannot be reached has dropped out by now, and the plan says whether it is needed.
- name: Change all hosts or none
  any_errors_fatal: true
  module_defaults:
    ansible.builtin.command:
      expand_argument_vars: false
  block:
    - name: Decide what to do, and refuse what cannot work
      ansible.builtin.import_tasks: preflight.yml

    - name: Show how the specs would change
      ansible.builtin.include_tasks: specs.yml
      when: ansible_check_mode

    - name: Carry out the plan
      ansible.builtin.include_tasks: rollout.yml
      when: not ansible_check_mode and _trtd_plan.summary | length > 0

    - name: Configure HAProxy, where nothing else has changed
      ansible.builtin.include_tasks: proxy.yml
      vars:
        _trtd_proxies: "{{ _trtd_plan.proxies }}"
      when: not ansible_check_mode and _trtd_plan.summary | length == 0 and _trtd_proxies | length > 0

    - name: Make sure that the other deployments serve
      ansible.builtin.include_tasks: verify.yml
      when: not ansible_check_mode and 'verify' in _trtd_plan.steps
