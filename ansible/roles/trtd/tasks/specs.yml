---
- name: Write each spec that differs
  ansible.builtin.copy:
    content: "{{ _trtd_plan.specs[item] }}"
    dest: /etc/trtd/{{ item }}.toml
    owner: root
    group: root
    mode: "0644"
  loop: "{{ _trtd_steps.write_spec }}"
