---
galaxy_info:
  role_name: trtd
  namespace: trtd
  author: The trtd project
  description: Install trtd, and roll out its deployments
  license: unspecified
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
      versions: [bookworm]
dependencies: []
