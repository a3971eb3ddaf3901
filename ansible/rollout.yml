---
- name: Install trtd and serve its deployments
  hosts: trtd
  become: true
  gather_facts: false
  roles:
    - trtd
