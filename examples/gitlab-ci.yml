# Add this to .gitlab-ci.yml, and copy gate.sh to ci/. The runner needs benchfleet, and must reach the coordinator.
# Keep BENCHFLEET_LOGIN in the project's CI/CD variables.
gate:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      changes: [models/**/*]
  script:
    - ci/gate.sh release models/model.onnx
  artifacts:
    when: always
    paths: [verdict.md]
    reports:
      junit: verdict.xml
