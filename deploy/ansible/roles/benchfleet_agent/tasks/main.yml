- name: Look for the agent's key
  ansible.builtin.stat:
    path: /var/lib/benchfleet-agent/agent/login
    get_checksum: false
  register: benchfleet_agent_key

- name: Check that a new host has an invitation
  ansible.builtin.assert:
    that: benchfleet_agent_key.stat.exists or benchfleet_agent_invitation | length > 0
    fail_msg: This host has not joined. Put a token from `benchfleet invite --role agent` in BENCHFLEET_INVITATION.
    quiet: true

- name: List the host's groups
  ansible.builtin.getent:
    database: group

- name: Make the agent's user
  ansible.builtin.user:
    name: benchfleet-agent
    system: true
    home: /var/lib/benchfleet-agent
    create_home: false
    shell: /usr/sbin/nologin
    groups: "{{ benchfleet_agent_groups }}"
    append: true
  register: benchfleet_agent_user

# No owner: systemd gives it and all within to the unit's user, but only if it finds that it has another.
- name: Make the agent's home
  ansible.builtin.file:
    path: /var/lib/benchfleet-agent
    state: directory
    mode: "0700"

- name: Install or upgrade
  ansible.builtin.import_tasks: install.yml

- name: Write agent.toml
  ansible.builtin.copy:
    dest: /var/lib/benchfleet-agent/agent.toml
    content: |
      name = {{ benchfleet_agent_name | string | to_json }}
      {{ benchfleet_agent_config }}
    owner: "{{ benchfleet_agent_owner }}"
    mode: "0600"
  register: benchfleet_agent_toml

- name: Install the unit
  ansible.builtin.copy:
    src: benchfleet-agent.service
    dest: /etc/systemd/system/
    mode: "0644"
  register: benchfleet_agent_unit

- name: Grant root to an agent for TIDL
  ansible.builtin.copy:
    src: tidl.conf
    dest: /etc/systemd/system/benchfleet-agent.service.d/
    mode: "0644"
    directory_mode: "0755"
  when: benchfleet_agent_tidl | bool
  register: benchfleet_agent_granted

- name: Deny root to any other
  ansible.builtin.file:
    path: /etc/systemd/system/benchfleet-agent.service.d/tidl.conf
    state: absent
  when: not benchfleet_agent_tidl | bool
  register: benchfleet_agent_denied

- name: Enrol and start
  vars:
    benchfleet_agent_changed: >-
      {{ [benchfleet_agent_user, benchfleet_agent_toml, benchfleet_agent_unit, benchfleet_agent_granted,
          benchfleet_agent_denied] | select('changed') | list | length > 0 }}
  block:
    - name: Hand over the invitation
      ansible.builtin.copy:
        dest: /var/lib/benchfleet-agent/invitation
        content: "{{ benchfleet_agent_invitation }}"
        owner: "{{ benchfleet_agent_owner }}"
        mode: "0600"
      when: not benchfleet_agent_key.stat.exists
      no_log: true
      diff: false

    # The unit is ready only once the agent has a key, so this fails if it cannot join.
    - name: Start the agent
      ansible.builtin.systemd:
        name: benchfleet-agent
        enabled: true
        daemon_reload: "{{ benchfleet_agent_changed }}"
        state: "{{ 'restarted' if benchfleet_agent_changed | bool else 'started' }}"
  always:
    # It may have uses left, and runners can read all that the agent can.
    - name: Take the invitation back
      ansible.builtin.file:
        path: /var/lib/benchfleet-agent/invitation
        state: absent
