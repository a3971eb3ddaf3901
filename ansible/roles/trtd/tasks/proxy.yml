---
- name: Have trtd write HAProxy's configuration, on one host of each deployment
  ansible.builtin.command:
    argv: "{{ [_trtd_trtctl, 'proxy-config', item] + _trtd_proxies[item].args }}"
  loop: "{{ _trtd_proxies | dict2items | selectattr('value.source', '==', inventory_hostname) | map(attribute='key') }}"
  register: _trtd_step
  changed_when: false
  failed_when: false

- name: Share the refusals
  ansible.builtin.import_tasks: share_failures.yml
  vars:
    _trtd_stage: check

# An instance is one deployment's HAProxy on one host.
- name: List the instances # noqa: run-once[task]
  ansible.builtin.set_fact:
    _trtd_instances: "{{ _trtd_proxies | trtd_instances(hostvars | trtd_collect(ansible_play_hosts, '_trtd_step')) }}"
  run_once: true

- name: Bring them up to date # noqa: run-once[task]
  run_once: true
  vars:
    _trtd_wanted: "{{ _trtd_instances | selectattr('config') }}"
    _trtd_file: /etc/haproxy/trtd-{{ item.name }}.cfg
    _trtd_unit: trtd-haproxy@{{ item.name }}.service
  block:
    - name: Look for HAProxy
      ansible.builtin.stat:
        path: /usr/sbin/haproxy
        get_checksum: false
        get_mime: false
        get_attributes: false
      delegate_to: "{{ item }}"
      loop: "{{ _trtd_wanted | map(attribute='host') | unique }}"
      register: _trtd_programs

    - name: Install the distribution's HAProxy
      ansible.builtin.package:
        name: haproxy
      delegate_to: "{{ item }}"
      loop: "{{ _trtd_programs.results | rejectattr('stat.exists') | map(attribute='item') }}"

    - name: Install the unit
      ansible.builtin.copy:
        src: trtd-haproxy@.service
        dest: /etc/systemd/system/
        mode: "0644"
      delegate_to: "{{ item }}"
      loop: "{{ _trtd_wanted | map(attribute='host') | unique }}"

    - name: Write the configuration
      ansible.builtin.copy:
        content: "{{ item.config }}\n"
        dest: "{{ _trtd_file }}"
        mode: "0644"
        validate: /usr/sbin/haproxy -c -f %s
      delegate_to: "{{ item.host }}"
      loop: "{{ _trtd_wanted }}"
      loop_control: &briefly
        label: "{{ item.name }}"

    # The unit keeps a copy of what it has loaded, so this holds after an interrupted run too.
    - name: Start or reload HAProxy, unless it runs with that configuration
      ansible.builtin.shell:
        cmd: |
          set -e
          cmp -s {{ _trtd_file }} /run/trtd-haproxy/{{ item.name }}/loaded.cfg && exit
          systemctl enable {{ _trtd_unit }}
          systemctl reload-or-restart {{ _trtd_unit }}
          echo changed
      delegate_to: "{{ item.host }}"
      loop: "{{ _trtd_wanted }}"
      loop_control: *briefly
      register: _trtd_loaded
      changed_when: "'changed' in _trtd_loaded.stdout"

    - name: Remove the HAProxy of a deployment that has no hosts
      ansible.builtin.shell:
        cmd: systemctl disable --now {{ _trtd_unit }} && rm {{ _trtd_file }} # noqa: command-instead-of-module
        removes: "{{ _trtd_file }}"
      delegate_to: "{{ item.host }}"
      loop: "{{ _trtd_instances | rejectattr('config') }}"
      loop_control: *briefly
