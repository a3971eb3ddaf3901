---
- name: Give each deployment a new key
  hosts: trtd
  become: true
  gather_facts: false
  roles:
    - role: trtd
      trtd_new_key: true
