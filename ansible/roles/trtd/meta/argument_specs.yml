---
argument_specs:
  main:
    short_description: Install trtd, and make each deployment serve as described
    options:
      trtd_source:
        description:
          - A wheel on the controller, whose dependencies the hosts get from their package index.
          - Or a folder on the controller with that wheel and all that it needs, for hosts with no network.
          - Or C(git+URL@REF), which the hosts can reach.
        type: str
        required: true
      trtd_deployments:
        description: The deployments. One that is not listed is left alone.
        type: list
        elements: dict
        default: []
        options:
          name:
            description: The NAME of C(trtd@NAME) and C(/etc/trtd/NAME.toml).
            type: str
            required: true
          hosts:
            description: Hosts of the inventory, the preferred first. An empty list removes the deployment.
            type: list
            elements: str
            required: true
          spec:
            description: The keys of the spec, without C(hosts) and C(hostfile).
            type: dict
          proxy:
            description: HAProxy in front of the deployment, configured by C(trtctl proxy-config).
            type: dict
            options:
              hosts:
                description: Hosts of the inventory that run it. They need not be in the play.
                type: list
                elements: str
                required: true
              http:
                description: The ADDRESS:PORT at which it takes HTTP.
                type: str
              grpc:
                description: The same for gRPC.
                type: str
              args:
                description: More arguments for C(trtctl proxy-config).
                type: list
                elements: str
      trtd_address:
        description: The name or address by which the other hosts reach this one. By default, its name in the inventory.
        type: str
      trtd_install_dir: &install_dir
        description: The folder under which each version gets an environment.
        type: str
        default: /opt/trtd
      trtd_python:
        description: The hosts' Python for those environments, 3.10 or later.
        type: str
        default: /usr/bin/python3
      trtd_pip_args:
        description: More arguments for C(pip install), such as an index or constraints.
        type: list
        elements: str
        default: []
      trtd_wait_timeout: &wait_timeout
        description: Seconds that a deployment gets to serve after a start. A reload gets twice that for each replica.
        type: int
        default: 1900
      trtd_new_key:
        description: Replace the key of each deployment.
        type: bool
        default: false
  patch:
    short_description: Move the ranks off this host, patch and reboot it, and put it back in use
    options:
      trtd_wait_timeout: *wait_timeout
      trtd_patch_tasks:
        description: A file of the tasks that patch a host. By default, all its packages are upgraded.
        type: str
        default: upgrade_packages.yml
      trtd_reboot_timeout:
        description: Seconds that a host gets to reboot.
        type: int
        default: 1800
      trtd_allow_outage:
        description: Also move the ranks of a deployment without C(replicas), which is down for a load each time.
        type: bool
        default: false
  uninstall:
    short_description: Stop every deployment, and remove trtd
    options:
      trtd_install_dir: *install_dir
      trtd_purge:
        description: Also remove the specs, keys, state, logs and caches, and the user.
        type: bool
        default: false
