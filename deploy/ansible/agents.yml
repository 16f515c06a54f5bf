- name: Install, enrol and upgrade benchfleet agents
  hosts: benchfleet_agents
  become: true
  roles:
    - benchfleet_agent
