---
_trtd_undo_dir: /var/lib/trtd-rollout
_trtd_patch_record: /var/lib/trtd-patch.json
_trtd_env: "{{ _trtd_plan.release.env }}"
_trtd_trtctl: "{{ _trtd_env }}/bin/trtctl"
_trtd_as_service: [setpriv, --reuid=trtd, --regid=trtd, --init-groups, --reset-env]
_trtd_version_work: "{{ _trtd_plan.version_work[inventory_hostname] }}"
_trtd_steps: "{{ _trtd_plan.changes | trtd_steps(inventory_hostname) }}"
_trtd_version_record: "{{ ['@version'] if _trtd_version_work.is_upgrading else [] }}"
_trtd_hosts: "{{ hostvars | trtd_collect(ansible_play_hosts, '_trtd_host') }}"
_trtd_desired: "{{ _trtd_hosts | trtd_desired(groups['all']) }}"

# This host's values of the variables that the plan is made from.
_trtd_variables:
  source: "{{ trtd_source }}"
  address: "{{ trtd_address }}"
  install_dir: "{{ trtd_install_dir }}"
  python: "{{ trtd_python }}"
  new_key: "{{ trtd_new_key | bool }}"
  deployments: "{{ trtd_deployments }}"

# What uninstalling removes, as words for a shell.
_trtd_installed: >-
  /etc/systemd/system/multi-user.target.wants/trtd@*.service
  /etc/systemd/system/trtd@.service
  /etc/sysusers.d/trtd.conf
  /etc/needrestart/conf.d/trtd.conf
  /usr/local/bin/trtd
  /usr/local/bin/trtctl
  {{ (trtd_install_dir ~ '/versions') | quote }}
  {{ (trtd_install_dir ~ '/wheels') | quote }}
  {{ _trtd_undo_dir | quote }}
  {{ _trtd_patch_record | quote }}
