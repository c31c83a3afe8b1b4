# docs/guides/deploying.md lists the secrets and add-ons that these manifests need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gateway.yaml
  - worker.yaml
  - autoscaler.yaml
# Add `pools` to run the stages in pools, and `vllm` after it to run the chat stage in vLLM.
components: []
# Set your own images here: one default build of the Dockerfile, and one with EXTRAS='[voice]'.
images:
  - {name: stayline, newName: localhost/stayline, newTag: latest}
  - {name: stayline-voice, newName: localhost/stayline-voice, newTag: latest}
