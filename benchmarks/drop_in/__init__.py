"""The drop-ins inside their hosts, beside `harl.tune` and the hosts' own searches."""
