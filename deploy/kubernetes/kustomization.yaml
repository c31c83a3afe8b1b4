# docs/deploying.md lists the secrets and add-ons that these expect.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gateway.yaml
  - worker.yaml
  - autoscaler.yaml
# Name your own builds of the Dockerfile here: one plain, and one with EXTRAS='[voice]'.
images:
  - {name: stayline, newName: localhost/stayline, newTag: latest}
  - {name: stayline-voice, newName: localhost/stayline-voice, newTag: latest}
