.PHONY: test-ansible

test-ansible: .venv/dev build/ansible/bin/ansible-playbook
	$(BIN)/pytest tests/ansible/role_in_lab.py

build/ansible/bin/ansible-playbook:
	$(PYTHON) -m venv build/ansible
	build/ansible/bin/pip install --quiet ansible-core==2.19.15
