---
- name: Find the package manager
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", pkg_mgr]

- name: Upgrade all packages with apt
  ansible.builtin.apt:
    update_cache: true
    upgrade: dist
  when: ansible_facts.pkg_mgr == 'apt'

- name: Upgrade all packages # noqa: package-latest
  ansible.builtin.package:
    name: "*"
    state: latest
  when: ansible_facts.pkg_mgr != 'apt'
