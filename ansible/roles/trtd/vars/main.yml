---
_trtd_undo_dir: /var/lib/trtd-rollout
_trtd_env: "{{ _trtd_plan.release.env }}"
_trtd_trtctl: "{{ _trtd_env }}/bin/trtctl"
_trtd_as_service: [setpriv, --reuid=trtd, --regid=trtd, --init-groups, --reset-env]
_trtd_mine: "{{ _trtd_plan.hosts[inventory_hostname] }}"
_trtd_steps: "{{ _trtd_plan.changes | trtd_steps(inventory_hostname) }}"
_trtd_version_record: "{{ ['@version'] if _trtd_mine.is_upgrading else [] }}"
_trtd_hosts: "{{ hostvars | trtd_collect(ansible_play_hosts, '_trtd_host') }}"

# What the variables ask of this host.
_trtd_wishes:
  source: "{{ trtd_source }}"
  address: "{{ trtd_address }}"
  install_dir: "{{ trtd_install_dir }}"
  python: "{{ trtd_python }}"
  new_key: "{{ trtd_new_key | bool }}"
  deployments: "{{ trtd_deployments }}"
