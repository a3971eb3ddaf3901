---
# meta/argument_specs.yml describes these, and trtd_source, which has no default.
trtd_deployments: []
trtd_address: "{{ inventory_hostname }}"
trtd_install_dir: /opt/trtd
trtd_python: /usr/bin/python3
trtd_pip_args: []
trtd_wait_timeout: 1900
trtd_new_key: false
trtd_purge: false
trtd_patch_tasks: upgrade_packages.yml
trtd_reboot_timeout: 1800
trtd_allow_outage: false
