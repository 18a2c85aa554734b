repo:
  namespace: alcoll
  api: v2.0
