---
- name: Run undo.py {{ _trtd_verb }}
  ansible.builtin.command:
    argv: "{{ [trtd_python, '-I', '-', _trtd_verb, _trtd_undo_dir] + _trtd_subjects }}"
    stdin: "{{ lookup('ansible.builtin.file', 'undo.py') }}"
  when: _trtd_subjects | length > 0
  changed_when: true
