benchfleet_agent_owner: "{{ 'root' if benchfleet_agent_tidl | bool else 'benchfleet-agent' }}"
benchfleet_agent_copied_wheel: /opt/benchfleet-agent/{{ benchfleet_agent_wheel | basename }}
