# The agent's wheel, on the controller. A wheel with other bytes is an upgrade.
benchfleet_agent_wheel: "{{ undef(hint='set benchfleet_agent_wheel to the wheel that `pip wheel --no-deps ./agent` makes') }}"
# What pip installs beside it: the engines.
benchfleet_agent_packages: [onnxruntime]
# Python 3.10 or newer, with venv.
benchfleet_agent_python: /usr/bin/python3
# Needed only for hosts that have not joined.
benchfleet_agent_invitation: "{{ lookup('ansible.builtin.env', 'BENCHFLEET_INVITATION') }}"
benchfleet_agent_name: "{{ inventory_hostname }}"
# The rest of agent.toml, as text.
benchfleet_agent_config: ""
# The groups that own the GPU's device files, as on a Jetson. By default, whichever of these two the host has.
benchfleet_agent_groups: "{{ ['video', 'render'] | select('in', ansible_facts.getent_group) | list }}"
# Runs the agent as root.
benchfleet_agent_tidl: false
