# Needed, each a path on the control host: heldout_site_file, heldout_rendered, heldout_site_key and
# heldout_certificates.
heldout_state: present  # or absent
heldout_command: heldout  # on the control host
heldout_enrol: true  # false for a node outside the partition
heldout_node_name: "{{ inventory_hostname_short }}"  # in Slurm
heldout_days: 365
heldout_renew: false  # certify nodes that have a certificate too
