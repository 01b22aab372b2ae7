# pytest suites/l10 --burnin-inventory examples/simulated.yaml --burnin-length full
simulation:
  system: hgx-h100
  seed: 1
  faults:
    - {fault: slow, hosts: gpu02, gpu: 5, size: 10%}
    - {fault: slow, hosts: gpu03, gpu: all}            # only the other servers show this one up
    - {fault: off_the_bus, hosts: gpu06, at: 5.5h}
    - {fault: narrow_pcie, where: {pallet: P-17}, share: 50%}
servers:
  - {hosts: "gpu[01-08]", rack: r01, pallet: P-16}
  - {hosts: "gpu[09-12]", rack: r02, pallet: P-17}
