---
- name: Remove trtd
  hosts: trtd
  become: true
  gather_facts: false
  tasks:
    - name: Stop every deployment and remove trtd
      ansible.builtin.import_role:
        name: trtd
        tasks_from: uninstall
