"""`harl.tune` and `harl.tune_network`: options in, a result out."""
