---
- name: Install the version beside the one that runs
  ansible.builtin.include_tasks: install.yml
  when: _trtd_plan.installs

- name: Ask whether the version can take over the ranks that run
  ansible.builtin.include_tasks: ask_release.yml
  when: "'restart_daemon' in _trtd_plan.steps"

- name: Create the user
  ansible.builtin.user:
    name: trtd
    system: true
    comment: trtd model serving
    home: /var/lib/trtd
    create_home: false
    shell: /usr/sbin/nologin
  when: _trtd_version_work.create_user

- name: Create the folder of the specs
  ansible.builtin.file:
    path: /etc/trtd
    state: directory
    mode: "0755"
  when: _trtd_version_work.create_folder

- name: Record what to go back to
  ansible.builtin.import_tasks: undo.yml
  vars:
    _trtd_verb: save
    _trtd_subjects: "{{ _trtd_version_record + _trtd_steps.record }}"

- name: Put the version in use
  ansible.builtin.include_tasks: switch.yml
  when: _trtd_plan.switches

# Before the specs, which may have keys that only this version knows.
- name: Restart the daemons
  ansible.builtin.include_tasks: restart_daemons.yml
  when: "'restart_daemon' in _trtd_plan.steps and _trtd_failures | length == 0"

- name: Write the specs
  ansible.builtin.import_tasks: specs.yml
  when: _trtd_failures | length == 0

- name: Give each deployment's hosts one key
  ansible.builtin.include_tasks: keys.yml
  when: "'read_key' in _trtd_plan.steps and _trtd_failures | length == 0"

- name: Let trtd choose between a reload and a restart
  ansible.builtin.include_tasks: dry_run.yml
  when: "'dry_run' in _trtd_plan.steps and _trtd_failures | length == 0"

- name: Check before anything stops
  ansible.builtin.include_tasks: check.yml
  when: "'check' in _trtd_plan.steps and _trtd_failures | length == 0"

# It must know a new host before a replica can move there.
- name: Configure HAProxy
  ansible.builtin.include_tasks: proxy.yml
  vars:
    _trtd_proxies: "{{ _trtd_plan.proxies }}"
  when: _trtd_plan.proxies | length > 0 and _trtd_failures | length == 0

- name: Stop what leaves or must start anew
  ansible.builtin.import_tasks: stop.yml
  when: _trtd_failures | length == 0

# An import or a block would test this at each task, and one failure would end the others' waits.
- name: Start, reload and wait
  ansible.builtin.include_tasks: serve.yml
  when: _trtd_failures | length == 0

- name: Go back where it does not serve
  ansible.builtin.include_tasks: rollback.yml
  when: _trtd_failures | length > 0

- name: Finish what has succeeded
  ansible.builtin.import_tasks: finish.yml

- name: Say what has failed # noqa: run-once[task]
  ansible.builtin.fail:
    msg: "{{ _trtd_rollback | trtd_rollback_report(_trtd_failures) | join('\n') }}"
  when: _trtd_rollback | length > 0
  run_once: true
