- name: Make the installation's folder
  ansible.builtin.file:
    path: /opt/benchfleet-agent
    state: directory
    mode: "0755"

- name: Copy the wheel
  ansible.builtin.copy:
    src: "{{ benchfleet_agent_wheel }}"
    dest: "{{ benchfleet_agent_copied_wheel }}"
    mode: "0644"
  register: benchfleet_agent_copy

# The record is written last, so an upgrade that was cut short is made again.
- name: Compare with what is installed
  ansible.builtin.copy: &record
    dest: /opt/benchfleet-agent/installed
    content: |
      {{ benchfleet_agent_copy.checksum | default('') }} {{ benchfleet_agent_packages | join(' ') }}
    mode: "0644"
  check_mode: true
  register: benchfleet_agent_record

- name: Install
  when: benchfleet_agent_record is changed
  block:
    # Runners start from the installed files, and must be of their agent's version.
    - name: Stop the agent
      ansible.builtin.systemd:
        name: benchfleet-agent
        state: stopped
      when: benchfleet_agent_key.stat.exists

    # The last step is for a new build that has the old one's version number.
    - name: Install the wheel and the engines
      ansible.builtin.shell: |
        set -e
        umask 022
        [ -x /opt/benchfleet-agent/bin/pip ] || {{ benchfleet_agent_python | quote }} -m venv /opt/benchfleet-agent
        /opt/benchfleet-agent/bin/pip install --quiet {{ benchfleet_agent_copied_wheel | quote }} \
          {{ benchfleet_agent_packages | map('quote') | join(' ') }}
        /opt/benchfleet-agent/bin/pip install --quiet --force-reinstall --no-deps {{ benchfleet_agent_copied_wheel | quote }}

    - name: Record what is installed
      ansible.builtin.copy: *record
