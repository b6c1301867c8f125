- name: Look for the node's certificate
  ansible.builtin.stat: {path: /etc/heldout/node-cert.json, follow: true}
  register: heldout_certificate

- name: Make the node's key and request
  ansible.builtin.command:
    argv: [/usr/local/lib/heldout/bin/node, enrol, --name, "{{ heldout_node_name }}"]
  register: heldout_request
  changed_when: true
  when: heldout_renew | bool or not heldout_certificate.stat.exists

# Each line is marked with the name that we know the node by, so none can ask in another's.
- name: Note the request
  ansible.builtin.set_fact:
    heldout_line: "{{ heldout_node_name }}: {{ heldout_request.stdout_lines[-1] }}"
  when: heldout_request is changed

- name: Certify them all
  vars:
    heldout_lines: "{{ ansible_play_batch | map('extract', hostvars) | selectattr('heldout_line', 'defined') | map(attribute='heldout_line') | list }}"
  when: heldout_lines | length > 0
  delegate_to: localhost
  become: false
  run_once: true
  block:
    - name: Sign the requests
      ansible.builtin.command:
        argv: ["{{ heldout_command }}", site, certify, "{{ heldout_site_file }}", /dev/stdin,
               --key, "{{ heldout_site_key }}", -o, "{{ heldout_certificates }}", --days, "{{ heldout_days | string }}"]
        stdin: "{{ heldout_lines | join('\n') }}"
      register: heldout_certified
      changed_when: true

    - name: Keep the entry for trust files
      ansible.builtin.copy:
        content: "{{ heldout_certified.stdout }}\n"
        dest: "{{ heldout_certificates }}/site-trust.toml"
        mode: "0644"

- name: Install the certificate
  ansible.builtin.shell: |
    printf %s {{ lookup('ansible.builtin.file', heldout_certificates ~ '/' ~ heldout_node_name ~ '.json') | b64encode }} |
      base64 -d | /usr/local/lib/heldout/bin/node enrol --certificate /dev/stdin
  changed_when: true
  when: heldout_request is changed
