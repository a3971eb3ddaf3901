---
# The unit names the links, so a supervisor that runs finds the new version through them.
- name: Link the commands
  ansible.builtin.file:
    path: /usr/local/bin/{{ item }}
    src: "{{ _trtd_env }}/bin/{{ item }}"
    state: link
    force: true
    follow: false
  loop: [trtd, trtctl]
  when: _trtd_version_work.is_upgrading

- name: Install the version's own unit
  ansible.builtin.command:
    argv: ["{{ _trtd_trtctl }}", install, --json, --bin-dir=/usr/local/bin]
  when: _trtd_version_work.is_upgrading
  register: _trtd_step
  changed_when: _trtd_step.rc == 0
  failed_when: false

- name: Share the refusals
  ansible.builtin.import_tasks: share_failures.yml
  vars:
    _trtd_stage: check
