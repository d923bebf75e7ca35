# Starts MariaDB, which refuses a data directory that another server has locked.
set -eu
options="--no-defaults --user=root --datadir=/data/db --innodb-log-file-size=8M --innodb-buffer-pool-size=16M --innodb-use-native-aio=0"
mkdir -p /data/db/app
exec mariadbd $options --socket=/tmp/mariadb.sock --pid-file=/tmp/mariadb.pid --skip-grant-tables --skip-name-resolve
