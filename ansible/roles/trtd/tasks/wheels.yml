---
# As one archive, since copying takes several round trips for each file.
- name: Send the wheels
  vars:
    _trtd_archive: "{{ _trtd_scratch.path }}"
  block:
    - name: Name an archive on the controller # noqa: run-once[task]
      ansible.builtin.tempfile:
        suffix: .tar
      register: _trtd_scratch
      delegate_to: localhost
      run_once: true
      become: false
      vars: &as_oneself
        ansible_become: false
      changed_when: false

    - name: Pack the wheels # noqa: command-instead-of-module run-once[task]
      ansible.builtin.command:
        argv: "{{ ['tar', '-chf', _trtd_archive, '--'] + _trtd_plan.release.wheels }}"
        chdir: "{{ _trtd_plan.release.folder }}"
      delegate_to: localhost
      run_once: true
      become: false
      vars: *as_oneself
      changed_when: false

    - name: Make an empty folder for the wheels
      ansible.builtin.file:
        path: "{{ trtd_install_dir }}/{{ item.path }}"
        state: "{{ item.state }}"
        mode: "0755"
      loop:
        - { path: wheels, state: absent }
        - { path: wheels, state: directory }
      when: _trtd_mine.install

    - name: Unpack the wheels
      ansible.builtin.unarchive:
        src: "{{ _trtd_archive }}"
        dest: "{{ trtd_install_dir }}/wheels"
        extra_opts: [--no-same-owner]
      when: _trtd_mine.install

  always:
    - name: Remove the archive # noqa: run-once[task]
      ansible.builtin.file:
        path: "{{ _trtd_archive }}"
        state: absent
      delegate_to: localhost
      run_once: true
      become: false
      vars: *as_oneself
      changed_when: false
