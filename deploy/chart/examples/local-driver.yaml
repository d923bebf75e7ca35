# Fences the directories under /mnt that hostPath or local PVs use today. `csi-fence audit` prints the new PVs.
localDriver:
  enabled: true
  root: /mnt
