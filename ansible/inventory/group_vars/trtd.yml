---
# A wheel or a folder of wheels on this machine, or git+URL@REF.
trtd_source: /srv/trtd/wheels

trtd_deployments:
  - name: mixtral
    hosts: "{{ groups['mixtral'] }}"
    spec:
      model_repository: /models/mixtral/v1

  - name: llama
    hosts: "{{ groups['llama'] }}"
    spec:
      model_repository: /models/llama/v1
      interface: ib0
      env:
        NCCL_DEBUG: WARN
