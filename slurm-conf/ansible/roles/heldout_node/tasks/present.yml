# The scratch folders are made and removed in check mode too, where install is a dry run.
- name: Install from a copy that only root can change
  check_mode: false
  block:
    - name: Make a scratch folder on the control host
      ansible.builtin.tempfile: {state: directory}
      register: heldout_packed
      delegate_to: localhost
      become: false
      run_once: true
      changed_when: false

    - name: Pack the rendered folder
      ansible.builtin.command:
        argv: [tar, --create, --owner=0, --group=0, --file, "{{ heldout_packed.path }}/rendered.tar",
               --directory, "{{ heldout_rendered }}", .]
      delegate_to: localhost
      become: false
      run_once: true
      changed_when: false

    - name: Make a scratch folder on the node, where programs may run
      ansible.builtin.tempfile: {state: directory, path: /usr/local/lib, prefix: .heldout-}
      register: heldout_copy
      changed_when: false

    - name: Unpack it there
      ansible.builtin.unarchive:
        src: "{{ heldout_packed.path }}/rendered.tar"
        dest: "{{ heldout_copy.path }}"
      changed_when: false

    - name: Install
      ansible.builtin.command:
        argv: "{{ [heldout_copy.path ~ '/node', 'install', heldout_copy.path] + (['--dry-run'] if ansible_check_mode else []) }}"
      register: heldout_installed
      changed_when: heldout_installed.stdout != 'Nothing to change.'

    - name: Read the options for /proc
      ansible.builtin.set_fact:
        heldout_gid: "{{ lookup('ansible.builtin.file', heldout_rendered ~ '/fstab') | regex_findall('gid=([0-9]+)') }}"

    - name: Hide processes now, as fstab will at the next boot
      ansible.builtin.shell: |
        grep -Eq '^proc /proc .*gid={{ heldout_gid[0] }},hidepid=(2|invisible)' /proc/mounts && exit
        mount -o remount,hidepid=2,gid={{ heldout_gid[0] }} /proc && echo remounted
      register: heldout_proc
      changed_when: heldout_proc.stdout == 'remounted'
      when: heldout_gid | length > 0 and not ansible_check_mode
  always:
    - name: Remove the node's scratch folder
      ansible.builtin.file: {path: "{{ heldout_copy.path }}", state: absent}
      when: heldout_copy.path is defined
      changed_when: false

    - name: Remove the control host's
      ansible.builtin.file: {path: "{{ heldout_packed.path }}", state: absent}
      delegate_to: localhost
      become: false
      run_once: true
      when: heldout_packed.path is defined
      changed_when: false
