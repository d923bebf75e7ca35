package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"
)

const (
	tableFile = "table"
	rowEvery  = 5 * time.Millisecond
)

// database is a writer like any real one: it finds the end of its table once, and trusts that nobody else moves it.
type database struct {
	name         string
	acknowledged [][]byte
	first, last  time.Time
	// stop returns once the last row is written. The other fields may be read after that.
	stop func() error
}

func startDatabase(ctx context.Context, name, volume string) (*database, error) {
	table, err := os.OpenFile(filepath.Join(volume, tableFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan error, 1)
	db := &database{name: name, stop: func() error { cancel(); return <-ended }}
	go func() {
		defer table.Close()
		ended <- db.insertRows(ctx, table)
	}()
	return db, nil
}

func (db *database) insertRows(ctx context.Context, table *os.File) error {
	if _, err := table.Seek(0, io.SeekEnd); err != nil {
		return err
	}
	for db.first = time.Now(); ctx.Err() == nil; time.Sleep(rowEvery) {
		row := fmt.Appendf(nil, "%s row %06d\n", db.name, len(db.acknowledged))
		if _, err := table.Write(row); err != nil {
			return err
		}
		if err := table.Sync(); err != nil {
			return err
		}
		db.acknowledged, db.last = append(db.acknowledged, row), time.Now()
	}
	return nil
}

// countRows looks on the volume for each row that a database has acknowledged.
func countRows(volume string, databases ...*database) (acknowledged, lost int, err error) {
	table, err := os.ReadFile(filepath.Join(volume, tableFile))
	for _, db := range databases {
		for _, row := range db.acknowledged {
			if acknowledged++; !bytes.Contains(table, row) {
				lost++
			}
		}
	}
	return acknowledged, lost, err
}
