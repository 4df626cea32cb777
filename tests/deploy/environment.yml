# The tools that check deploy/. `tests/run deploy` installs them in build/deploy-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - docker-compose=5.5
  - etcd=3.4
  - jq=1
  - kubernetes-client=1.34
  - kubernetes-helm=4.2
  - kubernetes-server=1.34
  - openssl=3
