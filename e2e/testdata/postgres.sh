# Starts PostgreSQL as its official image does: as process 1, so that SIGTERM waits for open sessions.
set -eu
PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH
as_db="setpriv --reuid=999 --regid=999 --clear-groups"
if [ ! -d /data/pg ]; then
  rm -rf /data/new
  install -d -o 999 -g 999 /data/new
  $as_db initdb --no-sync --wal-segsize=1 --auth=trust /data/new
  echo 'host all all all trust' >>/data/new/pg_hba.conf
  echo 'create table writes (nanos bigint, pod text, uid text, node text)' | $as_db postgres --single -F -D /data/new postgres
  sync -f /data
  mv /data/new /data/pg
  sync -f /data
fi
exec $as_db postgres -D /data/pg -c listen_addresses='*' -c unix_socket_directories= -c shared_buffers=16MB \
  -c recovery_init_sync_method=syncfs -c cluster_name="$POD_UID"
