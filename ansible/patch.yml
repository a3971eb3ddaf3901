---
- name: Patch and reboot the hosts, one by one
  hosts: trtd
  become: true
  gather_facts: false
  serial: 1
  any_errors_fatal: true
  tasks:
    - name: Move the ranks off this host, patch and reboot it, and put it back in use
      ansible.builtin.import_role:
        name: trtd
        tasks_from: patch
