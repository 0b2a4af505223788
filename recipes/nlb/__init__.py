"""Settings for `snn nlb fit`, one YAML file for each dataset."""
