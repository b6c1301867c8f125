- name: Check heldout_state
  ansible.builtin.assert:
    that: heldout_state in ['present', 'absent']
    quiet: true

- name: Install or uninstall
  ansible.builtin.include_tasks: "{{ heldout_state }}.yml"

- name: Enrol
  ansible.builtin.include_tasks: enrol.yml
  when: heldout_state == 'present' and heldout_enrol | bool and not ansible_check_mode
