- name: Uninstall
  ansible.builtin.command:
    cmd: /usr/local/lib/heldout/bin/node uninstall
    removes: /usr/local/lib/heldout/bin/node
