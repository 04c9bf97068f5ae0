"""Alembic runs this, inside the transaction that `database.py` has opened."""

from alembic import context

from voxkin.store.migration import version_table

context.configure(
    connection=context.config.attributes["connection"],
    transactional_ddl=True,
    version_table=version_table.name,
)
context.run_migrations()
