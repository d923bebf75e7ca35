package audit

import (
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// An image is known by the words of its name, since vendors put their own before and after that of the product.
var (
	databaseWords = strings.Fields(`
		postgres postgresql postgis pgvector pgvecto pgpro timescaledb spilo patroni citus paradedb
		mysql mariadb percona xtradb galera tikv mssql sqlserver oracle db2 firebird informix hana
		mongo mongod mongodb couchdb couchbase rethinkdb arangodb orientdb ravendb surrealdb foundationdb
		redis valkey keydb dragonfly kvrocks aerospike tarantool etcd consul zookeeper
		cassandra scylla scylladb cockroach cockroachdb yugabyte yugabytedb clickhouse crate questdb tdengine
		elasticsearch opensearch solr meilisearch typesense qdrant weaviate milvus chroma neo4j dgraph memgraph
		influxdb prometheus victoria loki kafka redpanda pulsar bookkeeper rabbitmq activemq artemis nats eventstore minio
		db database`)
	// toolWords mark what talks to a database, and keeps none.
	toolWords = strings.Fields(`
		exporter operator controller client cli shell tools toolkit utils backup xtrabackup dump restore migrate migration migrations init
		proxy router ui admin web express dashboard dashboards console commander insight connect connector rest registry agent adapter
		reloader sentinel alertmanager pushgateway docs`)
	// dataDirectories give away a database in an image of any name.
	dataDirectories = regexp.MustCompile(`^/(?:var/lib|var/opt|bitnami|usr/share|opt)/(postgresql|pgsql|mysql|mariadb|mongodb|mssql|clickhouse|cassandra|etcd|elasticsearch|kafka)(?:/data|/\d+/\w+)?/?$`)
	notAWord        = regexp.MustCompile(`[^a-z0-9]+`)
)

// databaseIn returns the database that an image's name stands for, and whether the name is a tool's.
func databaseIn(image string) (database string, tool bool) {
	repository, _, _ := strings.Cut(strings.ToLower(image), "@")
	folder, name := path.Split(repository)
	name, _, _ = strings.Cut(name, ":")
	// As in mssql/server and database/free.
	if folder = path.Base(folder); slices.Contains([]string{"server", "free", "express", "enterprise", "standard", "community"}, name) && !strings.ContainsAny(folder, ".:") {
		name = folder
	}
	for _, word := range notAWord.Split(name, -1) {
		bare := strings.TrimRight(word, "0123456789")
		switch {
		case slices.Contains(toolWords, word):
			return "", true
		case database != "":
		case word == "db" || word == "database":
			database = name
		case slices.Contains(databaseWords, word):
			database = word
		case slices.Contains(databaseWords, bare):
			database = bare
		}
	}
	return database, false
}

// databaseOn returns the database that writes to a volume of the workload, or "".
func (w workload) databaseOn(isVolume func(name string) bool) string {
	for _, container := range w.spec.Containers {
		database, tool := databaseIn(container.Image)
		if database != "" && slices.ContainsFunc(container.VolumeDevices, func(device corev1.VolumeDevice) bool { return isVolume(device.Name) }) {
			return database
		}
		for _, mount := range container.VolumeMounts {
			switch match := dataDirectories.FindStringSubmatch(mount.MountPath); {
			case mount.ReadOnly || !isVolume(mount.Name) || tool:
			case database != "":
				return database
			case match != nil:
				return match[1]
			}
		}
	}
	return ""
}

func (u claimUser) database() string {
	if u.readOnly {
		return ""
	}
	return u.databaseOn(u.isVolume)
}
