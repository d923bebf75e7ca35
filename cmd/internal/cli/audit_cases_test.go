package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/csi-fence/csi-fence/fencing/admin"
)

const (
	onN1         = "nodeName: n1"
	besideTheApp = "affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: app}}}]}}"
	recreate     = "strategy: {type: Recreate}"
)

func object(apiVersion, kind, metadata string, fields ...string) string {
	return fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {name: %s}, %s}", apiVersion, kind, metadata, strings.Join(fields, ", "))
}

func spec(fields ...string) string { return "spec: {" + strings.Join(fields, ", ") + "}" }

// podWith is a pod's spec. A claim may have further fields after its name, and mount those of the first volumeMount.
func podWith(image, mount string, claims []string, fields ...string) string {
	var volumes, mounts []string
	for i, claim := range claims {
		volumes = append(volumes, fmt.Sprintf("{name: v%d, persistentVolumeClaim: {claimName: %s}}", i, claim))
		mounts, mount = append(mounts, fmt.Sprintf("{name: v%d, %s}", i, mount)), "mountPath: /other"
	}
	container := fmt.Sprintf("containers: [{name: main, image: %q, volumeMounts: [%s]}]", image, strings.Join(mounts, ", "))
	return spec(append(fields, container, "volumes: ["+strings.Join(volumes, ", ")+"]")...)
}

func template(image string, fields ...string) string {
	return "template: {metadata: {labels: {app: app}}, " + podWith(image, "mountPath: /data", []string{"data"}, fields...) + "}"
}

func deployment(fields ...string) string {
	return object("apps/v1", "Deployment", "app", spec(fields...))
}

func claim(name, mode string, fields ...string) string {
	return object("v1", "PersistentVolumeClaim", name, spec(append(fields, "accessModes: ["+mode+"]")...))
}

func pv(name, source string) string {
	return object("v1", "PersistentVolume", name, spec("accessModes: [ReadWriteOnce]", source))
}

func csiPV(name, handle, attributes string) string {
	return pv(name, fmt.Sprintf("csi: {driver: d.test, volumeHandle: %s, volumeAttributes: {%s}}", handle, attributes))
}

// codesOf returns those of the problems and warnings.
func codesOf(t *testing.T, objects ...string) (codes []string, output string) {
	t.Helper()
	stdout, stderr, code := pipeThrough(t, strings.Join(objects, "\n---\n"), "audit -f - -o json")
	var audit admin.Audit
	if err := json.Unmarshal([]byte(stdout), &audit); err != nil {
		t.Fatalf("%v: %s", err, stderr)
	}
	for _, f := range audit.Findings {
		if f.Severity != admin.Info {
			codes = append(codes, string(f.Code))
		}
	}
	if (code == exitNo) != (len(codes) > 0) {
		t.Errorf("exit code %d with findings %v", code, codes)
	}
	return slices.Compact(slices.Sorted(slices.Values(codes))), stdout
}

func TestAuditFindsEachKindOfRiskAndNoOther(t *testing.T) {
	var (
		once      = claim("data", "ReadWriteOnce")
		scopeNode = claim("data, annotations: {csi-fence.io/scope: node}", "ReadWriteOnce")
		single    = deployment(recreate, template("app"))
		autoClass = object("storage.k8s.io/v1", "StorageClass", "auto, annotations: {csi-fence.io/failover: auto}", "provisioner: d.test")
		onAuto    = claim("data", "ReadWriteOnce", "storageClassName: auto")
		daemonSet = func(fields ...string) string { return object("apps/v1", "DaemonSet", "agent", spec(fields...)) }
		reader    = func(fields ...string) string {
			return object("v1", "Pod", "backup", podWith("app", "mountPath: /d", []string{"data, readOnly: true"}, fields...))
		}
		autoscaler = func(version string, most int) string {
			return object("autoscaling/"+version, "HorizontalPodAutoscaler", "app", spec("scaleTargetRef: {kind: Deployment, name: app}", fmt.Sprint("maxReplicas: ", most)))
		}
		cronJob = func(suspend bool) string {
			return object("batch/v1", "CronJob", "tick", spec(fmt.Sprint("suspend: ", suspend), "concurrencyPolicy: Forbid", "jobTemplate: {"+spec(template("app"))+"}"))
		}
		rollout = func(fields ...string) string {
			return object("argoproj.io/v1alpha1", "Rollout", "app", spec(fields...))
		}
		config = func(fields ...string) string {
			return object("apps.openshift.io/v1", "DeploymentConfig", "app", spec(fields...))
		}
	)
	for name, test := range map[string]struct {
		want    string
		objects []string
	}{
		"scope node, a database":            {"unfenced-database", []string{scopeNode, deployment(recreate, template("postgres:17", onN1))}},
		"scope node, a rollout":             {"rolling-update", []string{scopeNode, deployment(template("app"))}},
		"scope node, a rollout on one node": {"", []string{scopeNode, deployment(template("app", onN1))}},
		"scope node, replicas":              {"replicas", []string{scopeNode, deployment("replicas: 3", recreate, template("app"))}},
		"scope node, replicas together":     {"", []string{scopeNode, deployment("replicas: 3", template("app", besideTheApp))}},
		"scope node, a DaemonSet":           {"replicas", []string{scopeNode, daemonSet(template("app"))}},
		"scope node, a job elsewhere":       {"shared-claim", []string{scopeNode, single, cronJob(false)}},

		"an autoscaler":          {"replicas", []string{once, single, autoscaler("v2", 4)}},
		"one of the old version": {"replicas", []string{autoscaler("v1", 2), once, single}},
		"one that allows one":    {"", []string{once, single, autoscaler("v2", 1)}},
		"KEDA, from zero": {"replicas", []string{
			deployment("replicas: 0", recreate, template("app")), object("keda.sh/v1alpha1", "ScaledObject", "app", spec("scaleTargetRef: {name: app}")),
		}},
		"KEDA's jobs": {"replicas", []string{object("keda.sh/v1alpha1", "ScaledJob", "app", spec("jobTargetRef: {"+template("app")+"}"))}},

		"a ReplicationController":    {"replicas", []string{object("v1", "ReplicationController", "app", spec("replicas: 2", template("app")))}},
		"a Rollout":                  {"replicas rolling-update", []string{rollout("replicas: 2", "strategy: {canary: {}}", template("app"))}},
		"a blue-green Rollout":       {"rolling-update", []string{rollout("strategy: {blueGreen: {}}", template("app"))}},
		"a Rollout of a Deployment":  {"rolling-update", []string{rollout("workloadRef: {kind: Deployment, name: app}"), deployment("replicas: 0", recreate, template("app"))}},
		"a DeploymentConfig":         {"rolling-update", []string{config(template("app"))}},
		"one that recreates":         {"", []string{config(recreate, template("app"))}},
		"an unknown kind":            {"unexamined", []string{object("a.test/v1", "App", "app", spec("workers: [{"+template("app")+"}]"))}},
		"one with replicas":          {"replicas unexamined", []string{object("a.test/v1", "App", "app", spec("replicas: 2", template("app")))}},
		"one that only names claims": {"unexamined", []string{object("a.test/v1", "App", "app", spec("storage: {claimName: data}"))}},
		"one with no claim":          {"", []string{object("a.test/v1", "App", "app", spec("replicas: many"))}},

		"a reader anywhere":          {"reader-elsewhere", []string{single, reader()}},
		"a reader on another node":   {"reader-elsewhere", []string{deployment(recreate, template("app", onN1)), reader("nodeName: n2")}},
		"a reader on the same node":  {"", []string{deployment(recreate, template("app", onN1)), reader(onN1)}},
		"a reader that follows":      {"", []string{single, reader(besideTheApp)}},
		"a reader of a shared claim": {"", []string{claim("data, annotations: {csi-fence.io/scope: pod}", "ReadWriteMany"), single, reader()}},
		"subPath under auto":         {"auto-subpath", []string{autoClass, onAuto, object("v1", "Pod", "app", podWith("app", "mountPath: /d, subPath: x", []string{"data"}))}},
		"subPath under manual":       {"", []string{once, object("v1", "Pod", "app", podWith("app", "mountPath: /d, subPath: x", []string{"data"}))}},
		"auto beside manual":         {"mixed-failover", []string{autoClass, onAuto, claim("logs", "ReadWriteOnce"), object("v1", "Pod", "app", podWith("app", "mountPath: /d", []string{"data", "logs"}))}},
		"auto beside what it reads":  {"", []string{autoClass, onAuto, claim("logs", "ReadWriteOnce"), object("v1", "Pod", "app", podWith("app", "mountPath: /d", []string{"data", "logs, readOnly: true"}))}},
		"failover on a claim":        {"ignored-annotation", []string{claim("data, annotations: {csi-fence.io/failover: auto}", "ReadWriteOnce")}},
		"a driver that no node runs": {"no-driver", []string{csiPV("a", "a", ""), object("storage.k8s.io/v1", "CSINode", "n1", spec("drivers: [{name: other.test}]"))}},
		"a DaemonSet on one node":    {"", []string{daemonSet(template("app", "nodeSelector: {kubernetes.io/hostname: n1}"))}},
		"one that surges":            {"rolling-update", []string{daemonSet("updateStrategy: {rollingUpdate: {maxSurge: 1}}", template("app", onN1))}},
		"one on a pool of nodes":     {"replicas", []string{daemonSet(template("app", "nodeSelector: {pool: fast}"))}},
		"a CronJob":                  {"shared-claim", []string{single, cronJob(false)}},
		"a suspended CronJob":        {"", []string{single, cronJob(true)}},
		"a suspended Job":            {"", []string{single, object("batch/v1", "Job", "restore", spec("suspend: true", template("app")))}},

		"static CephFS": {"same-disk", []string{
			csiPV("a", "a", "clusterID: c, fsName: f, rootPath: /v/x/"), csiPV("b", "b", "clusterID: c, fsName: f, subvolumePath: /v/x"),
		}},
		"two CephFS paths": {"", []string{csiPV("a", "a", "clusterID: c, rootPath: /x"), csiPV("b", "b", "clusterID: c, rootPath: /y")}},
		"one LUN":          {"same-disk", []string{csiPV("a", "a", `iqn: "IQN.2020-01.test:t", lun: "1"`), pv("b", `iscsi: {iqn: "iqn.2020-01.test:t", lun: 1}`)}},
		"two LUNs":         {"", []string{csiPV("a", "a", `iqn: t, lun: "1"`), csiPV("b", "b", `iqn: t, lun: "2"`)}},
		"an SMB share":     {"same-disk", []string{csiPV("a", "a", `source: '\\NAS.test\Data'`), csiPV("b", "b", "source: //nas.test./data/")}},
		"a short name":     {"same-disk", []string{csiPV("a", "a", "server: nas, share: /db"), csiPV("b", "b", "server: nas.site.test, share: /db")}},
		"two servers":      {"", []string{csiPV("a", "a", "server: nas1, share: /db"), csiPV("b", "b", "server: nas2, share: /db")}},
		"one handle":       {"same-handle", []string{csiPV("a", "h", "server: nas, share: /one"), csiPV("b", "h", "server: nas, share: /two")}},
		"a copy with none": {"same-disk", []string{csiPV("a", "h", "server: nas, share: /one"), csiPV("b", "h", "")}},
	} {
		t.Run(name, func(t *testing.T) {
			if got, output := codesOf(t, test.objects...); strings.Join(got, " ") != test.want {
				t.Errorf("got %v, want [%s]:\n%s", got, test.want, output)
			}
		})
	}
}

func TestAuditKnowsADatabaseByItsImageOrItsDirectory(t *testing.T) {
	isDatabase := func(image, directory string) bool {
		codes, _ := codesOf(t, claim("data", "ReadWriteMany"), object("v1", "Pod", "app", podWith(image, "mountPath: "+directory, []string{"data"})))
		return slices.Contains(codes, "unfenced-database")
	}
	for image := range strings.FieldsSeq(`goharbor/harbor-db:v2 pgvector/pgvector:pg17 percona/percona-xtradb-cluster:8.0 percona/percona-server-mongodb
		crunchydata/crunchy-postgres:ubi8 registry.test/mssql/server:2022 bitnami/mariadb-galera bitnami/postgresql-repmgr mongodb/mongodb-community-server
		confluentinc/cp-kafka registry.test:5000/Postgres@sha256:ab gvenzl/oracle-free registry.test/database/express rhel9/postgresql-15 redis/redis-stack
		clickhouse/clickhouse-server victoriametrics/victoria-metrics zalando/spilo-16 minio/minio mysql8`) {
		if !isDatabase(image, "/data") {
			t.Errorf("%s is not taken for a database", image)
		}
	}
	for image := range strings.FieldsSeq(`nginx postgres-exporter mongo-express confluentinc/cp-kafka-connect percona/percona-xtrabackup dpage/pgadmin4
		nextcloud vaultwarden/server postgres.test/server postgres/app sandbox`) {
		if isDatabase(image, "/data") {
			t.Errorf("%s is taken for a database", image)
		}
	}
	if !isDatabase("ours/store", "/var/lib/postgresql/data") {
		t.Error("PostgreSQL's data directory is not taken for a database's")
	}
}

func TestAuditOffersNoSharedScopeForADatabase(t *testing.T) {
	_, output := codesOf(t, deployment(recreate, template("mysql")), object("batch/v1", "Job", "dump", spec(template("app"))))
	if !strings.Contains(output, "shared-claim") || strings.Contains(output, "scope=node") {
		t.Errorf("want a shared claim, and no advice to let both write:\n%s", output)
	}
}

func TestAuditReadsADirectoryAsKubectlDoes(t *testing.T) {
	dir := t.TempDir()
	if _, stderr, code := pipeThrough(t, "", "audit -f "+dir); code != exitCouldNotTell || !strings.Contains(stderr, "has no .yaml") {
		t.Errorf("an empty directory gives exit %d and %q", code, stderr)
	}
	succeed(t, os.Mkdir(filepath.Join(dir, "more"), 0o755))
	for name, text := range map[string]string{
		"app.YML": deployment(recreate, template("app")), "empty.yaml": "# nothing\n", "README.md": "no: [manifest",
		"more/job.yaml": object("batch/v1", "Job", "job", spec(template("app"))),
	} {
		succeed(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	if stdout, stderr, code := pipeThrough(t, "", "audit -f "+dir); code != 0 || !strings.Contains(stdout, "in 1 workload") || !strings.Contains(stderr, "-R reads them") {
		t.Errorf("exit %d:\n%s%s", code, stdout, stderr)
	}
	if stdout, stderr, code := pipeThrough(t, "", "audit -R -f "+dir); code != exitNo || !strings.Contains(stdout, "is shared by writers") {
		t.Errorf("with -R, exit %d:\n%s%s", code, stdout, stderr)
	}
}
