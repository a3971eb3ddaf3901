---
trtd:
  children:
    mixtral:
      hosts:
        gpu[01:05]:
    llama:
      hosts:
        gpu06:
        gpu07:
          # What the other hosts call it, where that is not its name here.
          trtd_address: 10.20.0.7
