---
- name: Refuse to take several hosts out of use at once
  ansible.builtin.assert:
    that: ansible_play_batch | length == 1
    fail_msg: "Hosts are patched one by one, so this play needs `serial: 1`."
    quiet: true

- name: Find the deployments on this host
  ansible.builtin.command:
    argv: [/usr/local/bin/trtctl, status, --json]
  register: _trtd_status
  check_mode: false
  changed_when: false
  failed_when: _trtd_status.stdout | length == 0

- name: Patch this host
  module_defaults:
    ansible.builtin.command:
      expand_argument_vars: false
  vars:
    _trtd_here: "{{ _trtd_status.stdout | trtd_patch_plan }}"
    _trtd_before: "{{ _trtd_recorded.stdout | default(_trtd_here | to_json, true) | from_json }}"
    _trtd_load: --timeout={{ trtd_wait_timeout }}
  block:
    - name: Refuse where a daemon does not answer
      ansible.builtin.fail:
        msg: "{{ _trtd_here.silent | first }} Its ranks cannot be moved. See `trtctl status` on this host."
      when: _trtd_here.silent | length > 0

    - name: Refuse what would fail requests
      ansible.builtin.fail:
        msg: >-
          This host has ranks of {{ _trtd_here.would_go_down | join(', ') }}, which has no `replicas`,
          and so would be down for a load. Set `replicas` in its spec, or set trtd_allow_outage.
      when: _trtd_here.would_go_down | length > 0 and not trtd_allow_outage | bool

    # A host that an operator has drained stays so. One that an interrupted run has drained does not.
    - name: Record the deployments that get this host back
      ansible.builtin.shell:
        cmd: set -e; [ -s {{ _trtd_patch_record }} ] || cat >{{ _trtd_patch_record }}; cat {{ _trtd_patch_record }}
        stdin: "{{ _trtd_here | to_json }}"
      register: _trtd_recorded
      changed_when: false

    - name: Move every deployment's ranks off this host
      ansible.builtin.command:
        argv: [/usr/local/bin/trtctl, drain, "{{ _trtd_here.host }}", "--timeout={{ _trtd_seconds }}"]
      vars:
        _trtd_seconds: "{{ _trtd_here.most_loads * (trtd_wait_timeout | int) }}"
      when: _trtd_here.running | length > 0
      changed_when: true

    - name: Patch it
      ansible.builtin.include_tasks: "{{ trtd_patch_tasks }}"

    - name: Reboot it
      ansible.builtin.reboot:
        reboot_timeout: "{{ trtd_reboot_timeout }}"

    - name: Put it back in use, check it, and wait until all replicas serve
      ansible.builtin.shell:
        cmd: |
          set -e
          /usr/local/bin/trtctl wait {{ item | quote }} --daemon --fail-fast {{ _trtd_load | quote }}
          /usr/local/bin/trtctl resume {{ _trtd_before.host | quote }} {{ item | quote }}
          {{ _trtd_as_service | join(' ') }} /usr/local/bin/trtctl check {{ item | quote }}
          /usr/local/bin/trtctl wait {{ item | quote }} --rollout --fail-fast {{ _trtd_load | quote }}
        chdir: /
      loop: "{{ _trtd_before.in_use }}"
      changed_when: true

    # The check passes with a broken host, as long as the others can serve. So ask for this host's role.
    - name: Wait until it could take ranks again
      ansible.builtin.command:
        argv: [/usr/local/bin/trtctl, status, --json]
      register: _trtd_after
      until: _trtd_after.stdout | trtd_newly_unfit(_trtd_before) | length == 0
      retries: 15
      delay: 2
      changed_when: false
      failed_when: false
      ignore_errors: true  # the next task says what has failed
      when: not ansible_check_mode

    - name: Patch no other host if this one has come back unfit
      ansible.builtin.fail:
        msg: >-
          Since the patch, this host cannot take ranks of {{ _trtd_broken | join(', ') }}.
          `trtctl status` says why. Repair it, and run the playbook again.
      vars:
        _trtd_broken: "{{ _trtd_after.stdout | trtd_newly_unfit(_trtd_before) }}"
      when: not ansible_check_mode and _trtd_broken | length > 0

    - name: Mark the work as done
      ansible.builtin.file:
        path: "{{ _trtd_patch_record }}"
        state: absent
